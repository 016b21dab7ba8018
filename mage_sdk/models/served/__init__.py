"""Models behind an OpenAI-compatible server.

`model` has `ServedModel`, which sends requests and retries them. `tokens` has `TokenServer`, which speaks to
vLLM and SGLang in token ids.

Requests: `request_builder` builds a body from `dialects` (what each kind of server accepts), `choices`
(constrained decoding), `tools` and `provider_state`. `responses` translates to and from the Responses API.

Transport: `settings` resolves the address and the secrets, `endpoint` sends one request over `clients`,
`faults` classifies failures, and `throttle` limits concurrency and rate.

Replies: `completion` parses a whole one, and `chunks` and `fragments` assemble a streamed one. `context`
detects an overflow that the server does not report.
"""
