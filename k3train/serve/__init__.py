"""A server with OpenAI's API, on the one decoding engine; and HAProxy in front of several."""
