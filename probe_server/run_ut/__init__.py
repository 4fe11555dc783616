"""Checking a dump: each entry becomes calls for the one verdict and the one report writer.

The command's own process loads no framework. It plans the work (`tasks`), hands it to workers
(`session`) and writes what they find (`results`, `overflows`). A worker (`check`) builds each
call's arguments (`arguments`), runs it on the device (`execution`), and has it judged
(`entry_judge`).
"""
