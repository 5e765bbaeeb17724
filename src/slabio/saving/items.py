# Forwarded
from slabio.saving.inputs import Contents as Contents
from slabio.saving.inputs import Item as Item
from slabio.saving.inputs import arrays_in as arrays_in
from slabio.saving.inputs import at_step as at_step
from slabio.saving.inputs import check_listed_coordinates as check_listed_coordinates
from slabio.saving.inputs import check_name as check_name
from slabio.saving.inputs import check_same_values as check_same_values
from slabio.saving.inputs import collect as collect
from slabio.saving.inputs import coordinate_item as coordinate_item
from slabio.saving.inputs import copied as copied
from slabio.saving.inputs import name_in as name_in
from slabio.saving.inputs import with_coordinates as with_coordinates
from slabio.saving.inputs import without_values as without_values
