"""The build half: graphs to native libraries and packed weights."""
