ENTRY_POINTS = {}
exchange = None
