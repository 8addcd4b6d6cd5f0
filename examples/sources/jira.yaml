# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# Jira Cloud. tapwell secret set jira_token
base_url: https://{{ vars.site }}.atlassian.net/rest/api/3
auth: {type: basic, username: "{{ vars.email }}", password: "{{ secret.jira_token }}"}
vars: {site: your-site, email: you@example.com}
key: id
tables:
  issues:
    path: /search/jql
    params:
      jql: updated >= "{{ since }}" order by created
      fields: summary,status,assignee,project,created,updated
    rows: issues
    paging: {type: cursor, param: nextPageToken, next: nextPageToken, size_param: maxResults, size: 100}
    incremental:
      field: fields.updated
      start: 2020-01-01
      # JQL reads times in the zone of the account's profile. Put that zone here.
      format: "%Y-%m-%d %H:%M"
      timezone: UTC
      lookback: 10m
      full_every: 7d
  worklogs:
    parent: issues
    path: /issue/{{ parent.id }}/worklog
    rows: worklogs
    paging: {type: offset, param: startAt, size_param: maxResults, size: 1000, total: total}
    empty_when: [code=404]
