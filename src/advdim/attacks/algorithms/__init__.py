"""One file and one class for each attack. `registry` names them."""
