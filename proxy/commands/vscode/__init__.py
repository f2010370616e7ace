"""`think-proxy setup vscode --write`: puts the local models into the user's own files."""
