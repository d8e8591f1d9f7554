"""How code outside trio reaches trio, and is seen out by it: for `bridge`, `portals` and `aio`.

*Home* is the trio thread that holds the tree. A *far end* is code that runs anywhere else.

    far end                                       home
    Line, with a Caller for each wait  ------->   Desk, which runs each request as an Errand
    the far code itself                <-------   Visit, which stops it by a Link and waits for it

The two sides share nothing but `Message`s, in one ordered stream each way.
"""
