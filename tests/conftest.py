from hypothesis import HealthCheck, Phase, settings

# Shrinking a whole model takes minutes. For a failure's smallest form, pass --hypothesis-profile=shrink.
settings.register_profile(
    "shrink", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("shrink"), phases=[Phase.explicit, Phase.generate])
settings.load_profile("quick")
