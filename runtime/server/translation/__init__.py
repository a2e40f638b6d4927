"""What the dialects that are translated onto chat completions share."""
