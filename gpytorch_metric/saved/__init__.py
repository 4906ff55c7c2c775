"""All that only files of earlier releases need: old module paths, and migrations."""
