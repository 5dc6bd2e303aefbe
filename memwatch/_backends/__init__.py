"""Memory spaces, and the back ends that count them. Only these modules name a kind of device."""
