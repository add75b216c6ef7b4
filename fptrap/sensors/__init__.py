"""The sensors, which say "look now" and nothing more.

backends     which of them work on this machine
control      switching them to match the open watches
threads      arming the threads that existed before a block
steps        tying an event to its instruction, and waking the judge
instruction  what the machine instruction of a trap did
"""
