# Forwarded
from slabio.views.labelled import expanded as expanded
from slabio.views.labelled import selected as selected
