"""`LayerFeatures`: one row of features from several depths of a frozen backbone."""
