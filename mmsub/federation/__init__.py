"""Questions, totals and rounds: how learning code talks to sites, with no Flower in sight."""
