"""One file for each protocol. Each turns a body into a job, and the job's output into its shape."""

from fleetwing.server.protocols import chat, completions, messages, responses, tokens

ENDPOINTS = {
    endpoint.path: endpoint
    for protocol in (completions, chat, responses, messages, tokens)
    for endpoint in protocol.ENDPOINTS
}
