"""Gets matches to learn from, and to judge by.

The `arena` plays them against `opponents`, or they are in `logs` already. `rewards` sums up an update's
matches, and `validation` those that are held out. `exploitability` needs no matches, since it asks the model
for its `choice_chances`. `failures` says when training goes on without matches that broke off.
"""
