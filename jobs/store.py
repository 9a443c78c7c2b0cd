"""`memeray store` as a Ray job: ray job submit -- python jobs/store.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["store", *sys.argv[1:]])
