# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# tapwell secret set salesforce_client_secret
base_url: "{{ auth.instance_url }}/services/data/v60.0"
auth:
  type: oauth2
  grant: client_credentials
  token_url: https://{{ vars.domain }}.my.salesforce.com/services/oauth2/token
  client_id: "{{ vars.client_id }}"
  client_secret: "{{ secret.salesforce_client_secret }}"
vars: {domain: your-company, client_id: your-consumer-key}
tables:
  accounts:
    # Unlike /query, this includes deleted records.
    path: /queryAll
    params:
      q: SELECT Id, Name, AnnualRevenue, IsDeleted, SystemModstamp FROM Account WHERE SystemModstamp >= {{ since }}
    rows: records
    paging: {type: link, next: nextRecordsUrl, total: totalSize}
    key: Id
    incremental: {field: SystemModstamp, start: 2000-01-01, lookback: 10m}
    deleted_when: [IsDeleted=true]
    columns:
      attributes: drop
      annual_revenue: {type: "decimal(18,2)"}
