from sft.settings.base import Group


class HubSettings(Group):
    """The Hub"""

    push_to_hub: str | None = None
    """OWNER/NAME of a private repository for best/ and its model card. The token comes from HF_TOKEN."""
