"""From files of documents to a token store."""
