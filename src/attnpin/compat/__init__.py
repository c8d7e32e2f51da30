"""Other libraries' private names, and our patches to them. Each is read with no default, so that a
rename fails loudly. Importing a module here imports no optional package."""
