"""CatNet, which classifies and moves each of Selective Search's proposals as a crop."""
