# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# tapwell secret set hubspot_token
base_url: https://api.hubapi.com/crm/v3
auth: {type: bearer, token: "{{ secret.hubspot_token }}"}
rate_limit: 4/s
tables:
  contacts:
    path: /objects/contacts/search
    body:
      filterGroups:
        - filters:
            - {propertyName: lastmodifieddate, operator: BETWEEN, value: "{{ since }}", highValue: "{{ until }}"}
      sorts: [{propertyName: hs_object_id, direction: ASCENDING}]
      properties: [email, firstname, lastname, lastmodifieddate]
    rows: results
    # A search gives at most 10,000 results, so a span with more is split.
    paging: {type: offset, param: body.after, size_param: body.limit, size: 100, total: total, max_rows: 10000}
    key: id
    # The search index lags, and leaves out archived contacts.
    incremental: {field: properties.lastmodifieddate, format: epoch_ms, start: 2015-01-01, lookback: 10m, full_every: 7d}
