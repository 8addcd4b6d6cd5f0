# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# tapwell secret set zendesk_token
base_url: https://{{ vars.subdomain }}.zendesk.com/api/v2
auth: {type: basic, username: "{{ vars.email }}/token", password: "{{ secret.zendesk_token }}"}
vars: {subdomain: your-company, email: you@example.com}
# The limit of the export endpoints.
rate_limit: 10/m
key: id
tables:
  tickets:
    path: /incremental/tickets/cursor.json
    params: {start_time: "{{ since }}"}
    rows: tickets
    # The last page has a link too.
    paging: {type: link, next: after_url, stop_when: [end_of_stream=true]}
    # The export goes by `generated_timestamp`, not `updated_at`, and leaves out the last minute.
    incremental: {field: generated_timestamp, format: epoch_s, start: 2010-01-01, lookback: 1m}
    deleted_when: [status=deleted]
    unnest: [custom_fields]
  groups:
    path: /groups
    rows: groups
    paging: {type: link, next: links.next, has_more: meta.has_more, size_param: "page[size]", size: 100}
