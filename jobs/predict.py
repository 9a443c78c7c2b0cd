"""`memeray predict` as a Ray job: ray job submit -- python jobs/predict.py [the same arguments]"""

import sys

from memeray.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
