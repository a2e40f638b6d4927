"""From transformers' own `forward` to a graph: substitute, export, flatten."""
