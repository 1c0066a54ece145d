"""How a module is swapped, declines a call, is counted and proves itself. It knows no library."""
