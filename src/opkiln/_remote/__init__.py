"""The remote cache: libraries that other machines have built. A local hit imports nothing from here."""
