"""From files and ordinary collections into a collection, by a plan that can be printed."""
