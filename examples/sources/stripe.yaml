# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# tapwell secret set stripe_key
base_url: https://api.stripe.com/v1
auth: {type: bearer, token: "{{ secret.stripe_key }}"}
rate_limit: 25/s
rows: data
paging: {type: cursor, param: starting_after, next: last.id, has_more: has_more, size_param: limit, size: 100}
key: id
columns:
  created: {type: time, format: epoch_s}
  metadata: {type: json}
tables:
  # Customers change, and can be filtered only by when they were made, so they are read whole.
  customers:
    path: /customers
  # Events never change. Stripe keeps them for 30 days, so sync more often than that, and never with `--full`.
  events:
    path: /events
    params: {"created[gte]": "{{ since }}"}
    incremental: {field: created, format: epoch_s, lookback: 5m}
    columns:
      created: {type: time, format: epoch_s}
      data: {type: json}
