// Stands in for the real header, whose parts come from slim.h or are included where the source names them.
