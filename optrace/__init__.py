"""optrace"""
