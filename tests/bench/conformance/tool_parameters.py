"""Whether every parameter of a tool's schema reaches the prompt, for each chat template.

python tests/bench/conformance/tool_parameters.py FOLDER_OF_JINJA_FILES
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.tool_schemas import SCHEMAS, lost_words, template_of


def main(folder):
    files = sorted(Path(folder).glob("*.jinja"))
    whole = 0
    for file in files:
        template = template_of(file.read_text())
        lost = {name: words for name in SCHEMAS if (words := lost_words(template, name))}
        whole += not lost
        print(f"{file.stem:<50} {lost or 'all shown'}")
    print(f"{whole} of {len(files)} templates show every parameter of {len(SCHEMAS)} schemas")
    return whole < len(files)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
