repo:
  namespace: keel
