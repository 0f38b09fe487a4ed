# Makes the folder `home`, in the current folder, belong to this user. If the kubelet made it, it belongs to root,
# and then git and ssh distrust what is in it. Only root can change an owner, so the contents move to a new folder.
# A run that is interrupted is finished by the next.
set -eu

if [ -d home ] && [ ! -O home ]; then
    # Some network file systems give every file the same owner. There is nothing to gain on those.
    mkdir -p home.new && [ -O home.new ] || exit 0
    rmdir home.new
    mv -T home home.moving
fi
mkdir -p home
[ -d home.moving ] || exit 0

for entry in home.moving/* home.moving/.[!.]* home.moving/..?*; do
    [ -e "$entry" ] || [ -L "$entry" ] || continue
    # A folder that this user cannot write to, such as a mount point that root made, can only be copied.
    mv "$entry" home/ 2>/dev/null || cp -RPp "$entry" home/ || echo "cannot copy all of $entry" >&2
done
rmdir home.moving 2>/dev/null || mv -T home.moving "home.left-$(date +%s)"
