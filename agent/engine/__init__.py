"""The one path behind every door: event, request, grant, commit, apply."""
