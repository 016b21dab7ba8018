"""The providers' own addresses, answered in this process by their stand-ins. No socket is opened."""

import json

import httpx2

from tests.support import dialects

PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "gemini": ("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "mistral": ("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "azure": ("https://mine.openai.azure.com/openai/v1", "AZURE_OPENAI_API_KEY"),
}


def mock_providers(monkeypatch):
    """Replace the HTTP transport, set each provider's variables, and return the list of what is sent."""
    sent = []

    async def handle(transport, request):
        sent.append(request)
        status, payload = 404, {"error": {"message": "Not Found"}}
        for kind, (address, _) in PROVIDERS.items():
            if request.url == f"{address}/chat/completions":
                status, payload, _ = getattr(dialects, kind)(json.loads(request.content))
                if request.headers["authorization"] != f"Bearer secret-of-{kind}":
                    status, payload = 401, {"error": {"message": "Unauthorized"}}
        return httpx2.Response(status, stream=httpx2.ByteStream(json.dumps(payload).encode()))

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", handle)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com/")
    for kind, (_, variable) in PROVIDERS.items():
        monkeypatch.setenv(variable, f"secret-of-{kind}")
    return sent
