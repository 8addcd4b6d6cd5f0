# Written from the vendor's public API docs, and tested against a local imitation. Not tried against the live service.
# tapwell secret set github_token
base_url: https://api.github.com
auth: {type: bearer, token: "{{ secret.github_token }}"}
headers: {Accept: application/vnd.github+json, X-GitHub-Api-Version: 2022-11-28}
vars: {repo: octocat/hello-world}
rate_limit: [15/s, 5000/h]
concurrency: 4
paging: {type: link, size_param: per_page, size: 100}
key: id
tables:
  issues:
    path: /repos/{{ vars.repo | path }}/issues
    # Sorted by creation, an edit does not move an issue between pages.
    params: {state: all, sort: created, direction: asc, since: "{{ since }}"}
    incremental: {field: updated_at, lookback: 5m}
    # The endpoint also lists pull requests.
    columns:
      pull_request_url: pull_request.url
    where: pull_request_url is null
    unnest: [labels]
  comments:
    parent: {table: issues, where: comments > 0}
    path: /repos/{{ vars.repo | path }}/issues/{{ parent.number }}/comments
    empty_when: [code=404, code=410]
