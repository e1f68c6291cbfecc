"""Tables, from files and from memory. Arrow reads them all."""
