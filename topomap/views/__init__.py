"""Tables, trees, pictures and JSON."""
