"""Does a task score the same in two sandboxes?"""
