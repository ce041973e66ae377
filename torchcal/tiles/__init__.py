"""Work on many pairs, a tile at a time, in bounded memory."""
