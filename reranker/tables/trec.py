RUN_SUFFIXES = (".run", ".trec")
