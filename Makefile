BIN := .venv/bin

.PHONY: typecheck

# mypy cannot follow the package's mapping onto the root folder, so it reads a folder of links.
typecheck:
	@mkdir -p .typecheck/prefixserve
	@for part in __init__.py configs deploy kernels router workers; do \
		[ -e .typecheck/prefixserve/$$part ] || ln -s ../../$$part .typecheck/prefixserve/$$part; done
	$(BIN)/mypy -p prefixserve
