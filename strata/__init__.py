"""The control side of Strata: settings, cluster, driver, text and HTTP."""
