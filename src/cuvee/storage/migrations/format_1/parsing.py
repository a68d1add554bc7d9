"""Upgrades from format 1: parse options."""

from cuvee.storage.migrations.upgrade import Upgrade

UPGRADES = {
    "spelling": Upgrade("cuvee.parse_options", added={"time_format": None, "missing_values": None}),
}
