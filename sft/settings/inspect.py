from sft.settings import Settings


class InspectSettings(Settings):
    pass
