"""Tables that are read where they are: Delta, Iceberg, a catalogue's, or over JDBC."""
