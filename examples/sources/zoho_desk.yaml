# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# tapwell secret set zoho_client_secret; tapwell secret set zoho_refresh_token
base_url: https://desk.zoho.com/api/v1
auth:
  type: oauth2
  grant: refresh_token
  token_url: https://accounts.zoho.com/oauth/v2/token
  client_id: "{{ vars.client_id }}"
  client_secret: "{{ secret.zoho_client_secret }}"
  refresh_token: "{{ secret.zoho_refresh_token }}"
  expired_when: [errorCode=INVALID_OAUTH]
headers: {Authorization: Zoho-oauthtoken $token, orgId: "{{ vars.org }}"}
vars: {org: your-org-id, client_id: your-client-id}
concurrency: 4
rows: data
# An empty page is a 204. Should the API count from 1, the key removes the one row of overlap.
paging: {type: offset, param: from, size_param: limit, size: 100}
key: id
tables:
  tickets:
    path: /tickets
    params: {sortBy: createdTime}
  comments:
    parent: {table: tickets, where: comment_count != '0'}
    path: /tickets/{{ parent.id }}/comments
