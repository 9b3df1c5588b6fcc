"""What a component is: its parameters, statistics, log density, M-step and draws."""
