"""Constants that give saved numbers their meaning. Changing one changes the format, and needs a migration."""

# The learned score.
SPARSITY_NEIGHBOURS = 10  # the reference items whose distances say how empty a region is
VOTE_WEIGHT = 1.25  # more helps the reference classes, and harms all others

# Class scores. The penalties are the values that the methods' papers suggest.
RAPS_PENALTY, SAPS_PENALTY, FREE_RANKS = 0.01, 0.2, 2
SHARE_STRETCH = 61.0  # spreads a row's top margin over many turns of the unit interval

# Hashes of the items that `fit` has seen.
HASHED_VIEWS = 6  # enough that distinct items almost never agree in all
