"""Streaming moments and the readouts solved from them. No torch here."""
