# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# The GraphQL Admin API. tapwell secret set shopify_token
base_url: https://{{ vars.shop }}.myshopify.com/admin/api/2026-07
auth: {type: api_key, param: header.X-Shopify-Access-Token, value: "{{ secret.shopify_token }}"}
vars: {shop: your-shop}
# A throttle comes as an error inside a 200.
retry_when: ["errors[*].extensions.code=THROTTLED"]
retry: {attempts: 8}
tables:
  # Unless the app was granted access to all orders, the API gives only those of the last 60 days.
  orders:
    path: /graphql.json
    body:
      query: |
        query ($after: String, $filter: String) {
          orders(first: 100, after: $after, query: $filter, sortKey: UPDATED_AT) {
            nodes { id name updatedAt totalPriceSet { shopMoney { amount currencyCode } } }
            pageInfo { hasNextPage endCursor }
          }
        }
      variables: {filter: "updated_at:>='{{ since }}'"}
    rows: data.orders.nodes
    paging:
      type: cursor
      param: body.variables.after
      next: data.orders.pageInfo.endCursor
      has_more: data.orders.pageInfo.hasNextPage
    key: id
    incremental: {field: updatedAt, start: 2020-01-01, lookback: 5m}
    columns:
      total: {from: totalPriceSet.shopMoney.amount, type: "decimal(18,3)"}
      currency: totalPriceSet.shopMoney.currencyCode
