"""The primitives, by family. Their rules use each other, so these modules refer to each other by module."""
